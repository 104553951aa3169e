/* The list of instruction sets. Each has a folder here. */
#include "core/isa.h"

extern const InstructionSet isa_avx512bf16, isa_avx512, isa_avx2, isa_neon, isa_portable;

const InstructionSet *const instruction_sets[] = {
    &isa_avx512bf16, &isa_avx512, &isa_avx2, &isa_neon, &isa_portable, NULL,
};

const InstructionSet *isa = &isa_portable;
