project(
  'bigquant_spark',
  'c',
  'cython',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

python = import('python').find_installation(pure: false)
compiler = meson.get_compiler('c')
libm = compiler.find_library('m', required: false)
native = 'bigquant_spark/native'

install_subdir('bigquant_spark', install_dir: python.get_install_dir(), exclude_directories: ['__pycache__'])

# Each kernel set has a header of its name in ext/simd/. Its entry is [int8 backend, compiler flags, the condition
# from ext/cpu.h under which a CPU supports it]. The fastest comes first.
kernel_sets = {}
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mpopcnt', '-mtune=haswell']
  avx512 = avx2 + ['-mavx512bw', '-mavx512dq', '-mavx512vl']
  kernel_sets += {
    'avx512vnni': ['acc32', avx512 + '-mavx512vnni', 'HAS_AVX512 && HAS("avx512vnni")'],
    'avxvnni': ['acc32', avx2 + '-mavxvnni', 'HAS_AVX2 && has_cpuid_bit(7, 1, EAX, 4)'],
    'avx512bw': ['acc16', avx512, 'HAS_AVX512'],
    'avx2': ['acc16', avx2, 'HAS_AVX2'],
  }
elif host_machine.cpu_family() == 'aarch64'
  kernel_sets += {'neon': ['acc32', ['-march=armv8.2-a+dotprod'], 'ARM_HAS(HWCAP_ASIMDDP, "FEAT_DotProd")']}
endif
kernel_sets += {'portable': ['acc32', [], '1']}

kernel_flags = [
  '-ffp-contract=off', # for the same bits on every CPU, only explicit FMAs are fused
  '-fno-math-errno',
  '-fwrapv', # an accumulator may wrap around if its final value is in range
  '-fno-strict-aliasing',
  '-DCYTHON_INLINE=inline __attribute__((always_inline))',
] + compiler.get_supported_arguments(
  '--param=max-completely-peeled-insns=20000', # the micro-kernel's loops over its tile must unroll completely
  '--param=max-completely-peel-times=32',
  '-fno-tree-loop-distribute-patterns', # they must not become calls to memcpy
  '-fno-inline-functions-called-once', # inlining a micro-kernel into its caller causes spills
  '-fira-region=all', # otherwise GCC copies accumulators between registers inside the micro-kernel's loop
  '-fno-schedule-insns', # on Arm, GCC would hoist all of the tile's loads and spill
  '-mno-stv', # on x86, GCC would keep a pointer in a vector register and use the MACs' execution ports
)
if compiler.get_id() == 'clang'
  kernel_flags += ['-mllvm', '-unroll-threshold=2000'] # unrolls the loops over the tile
endif

# On Skylake, an inner loop's position in the binary changes its speed by up to 10%. These flags align every loop,
# and keep branches off 32-byte boundaries (Intel's JCC erratum).
skylake_flags = ['-falign-loops=32', '--param=align-threshold=65536', '-Wa,-mbranches-within-32B-boundaries']
tuning_flags = {'avx512bw': skylake_flags, 'avx2': skylake_flags}

cython = find_program('cython')
cython_directives = ['--directive', import('fs').read('ext/cython_directives.txt').strip()]
generated_c = {}
built_sets = []
foreach name, kernel_set : kernel_sets
  isa_flags = kernel_set[1]
  if name not in get_option('kernel_sets') + 'portable'
    continue
  endif
  if isa_flags != [] and not compiler.has_multi_arguments(isa_flags)
    warning('This compiler is too old for the @0@ kernels, so CPUs that support them will use slower kernels.'.format(name))
    continue
  endif
  built_sets += '{"@0@", @1@}'.format(name, kernel_set[2])
  backend = 'kernels_' + kernel_set[0]
  if backend not in generated_c
    generated_c += {
      backend: custom_target(
        input: 'ext' / backend + '.pyx',
        output: backend + '.c',
        depfile: backend + '.c.dep',
        command: [cython, cython_directives, '--depfile', '@INPUT@', '-o', '@OUTPUT@'],
      ),
    }
  endif
  python.extension_module(
    '_kernels_' + name,
    generated_c[backend],
    c_args: kernel_flags + isa_flags + compiler.get_supported_arguments(tuning_flags.get(name, [])) + [
      '-DVECTOR_HEADER="@0@.h"'.format(name),
      '-DPyInit_@0@=PyInit__kernels_@1@'.format(backend, name),
    ],
    include_directories: 'ext/simd',
    dependencies: libm,
    install: true,
    subdir: native,
  )
endforeach

python.extension_module(
  '_cpu',
  'ext/_cpu.pyx',
  c_args: '-DKERNEL_SETS=' + ', '.join(built_sets),
  include_directories: 'ext',
  install: true,
  subdir: native,
)
