/* Detects the kernel sets that this CPU and its operating system support. meson.build has each set's condition. */
#include <stddef.h>

#if defined(__x86_64__)
#include <cpuid.h>
#define HAS __builtin_cpu_supports
#define HAS_AVX2 (HAS("avx2") && HAS("fma") && HAS("popcnt"))
#define HAS_AVX512 (HAS_AVX2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))

/* For a feature that some compilers can target but __builtin_cpu_supports cannot detect. */
enum { EAX, EBX, ECX, EDX };
static inline int has_cpuid_bit(unsigned leaf, unsigned subleaf, int reg, int bit) {
  unsigned regs[4];
  return __get_cpuid_count(leaf, subleaf, regs + EAX, regs + EBX, regs + ECX, regs + EDX) && regs[reg] >> bit & 1;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define ARM_HAS(hwcap, feature) ((getauxval(AT_HWCAP) & hwcap) != 0)

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#define ARM_HAS(hwcap, feature) is_sysctl_set("hw.optional.arm." feature)
static inline int is_sysctl_set(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

#else
#define ARM_HAS(hwcap, feature) 0
#endif

/* The name of the supported set at `index`, fastest first, or NULL past the last. */
static const char *get_runnable_kernel_set(int index) {
  struct { const char *name; int is_supported; } sets[] = {KERNEL_SETS};
  for (size_t i = 0; i < sizeof sets / sizeof *sets; i++)
    if (sets[i].is_supported && index-- == 0) return sets[i].name;
  return NULL;
}
