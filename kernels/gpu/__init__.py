"""The kernels in Triton. Under TRITON_INTERPRET=1 they run on the CPU, slowly."""
