#!/usr/bin/env bash
# Creates DIRECTORY/python: an aarch64 Python that runs under qemu-user, with the project's dependencies except pyspark.
# DIRECTORY/cross.ini is meson's cross file for it. Nothing is installed outside DIRECTORY.
set -euo pipefail
for tool in micromamba aarch64-linux-gnu-gcc qemu-aarch64; do
  command -v $tool >/dev/null && continue
  echo "$tool is missing. This script needs micromamba, and Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user." >&2
  exit 1
done
mkdir -p "$1"
directory=$(realpath "$1")
version=$(cat .python-version)
root=$directory/root

# The Python of a stable Debian is too old.
micromamba create --quiet --yes --no-pyc --root-prefix "$directory/packages" --prefix "$root" --platform linux-aarch64 \
  --override-channels --channel conda-forge "python=$version=*_cp${version/./}" libstdcxx pip
rm -r "$directory/packages"

# -0 makes this script sys.executable, so that Python's subprocesses run under qemu too.
cat >"$root/bin/emulated-python" <<SCRIPT
#!/bin/sh
unset PYTHONPATH
export QEMU_CPU=\${QEMU_CPU:-neoverse-n1} PYTHONSAFEPATH=1
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$root/bin/emulated-python" "$root/bin/python$version" "\$@"
SCRIPT
chmod +x "$root/bin/emulated-python"
ln -s "lib/python$version/site-packages" "$root/site-packages"

cat >"$directory/cross.ini" <<INI
[binaries]
c = 'aarch64-linux-gnu-gcc'
strip = 'aarch64-linux-gnu-strip'
cython = 'cython'
python = '$root/bin/emulated-python'
[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
INI

python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
  grep -v ^pyspark >"$directory/requirements.txt"
python -m pip install --quiet --upgrade --no-warn-conflicts --target "$root/site-packages" \
  --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
  --requirement "$directory/requirements.txt" meson-python pytest
ln -s root/bin/emulated-python "$directory/python"
