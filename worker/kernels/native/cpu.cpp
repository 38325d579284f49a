// Says which instruction sets this CPU has. It is built alone, with none of them enabled.

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

extern "C" __attribute__((visibility("default"))) bool tokenloom_cpu_has(const char* wanted) {
    const std::string_view name = wanted;
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return false;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // not every compiler can name F16C and AVX-VNNI
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_F16C)) return false;
    if (name == "avx512") {
        return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    }
    if (name == "avxvnni") return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1U << 4;
    return name == "avx2";
#elif defined(__linux__)
    return name == "neon" && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return name == "neon";  // all Apple silicon has dot products
#endif
}
