"""The kernel as LLVM IR, one module a stage."""
