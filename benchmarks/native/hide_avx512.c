// Preloaded into a process on Linux, this makes the processor seem to have no AVX-512.
//
// XLA's flag is not enough: its library of products, and PyTorch's, ask the processor themselves.
// Linux can make that question fault, and the handler gives the answer with some bits cleared.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (*(unsigned short *)registers[REG_RIP] != 0xa20f) {  // a real fault, and not CPUID
    signal(SIGSEGV, SIG_DFL);
    return;
  }
  unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && part == 0) b &= ~0xdc230000, c &= ~0x5842, d &= ~0x3c0010c;  // with AMX
  if (leaf == 7 && part == 1) a &= ~0x20, d &= ~0x80000;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void hide(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
  if (allow_cpuid(0)) {
    perror("This machine cannot hide AVX-512");
    _exit(1);
  }
}
