"""The vector kernel: its tables, its LLVM IR, and the two ways to call it."""
