"""The C extension, which is missing where Tenure was installed without a compiler. Importing this imports no torch."""

__all__ = ["IS_BUILT", "PROBLEM", "REMEDY", "native"]

REMEDY = "Install a C compiler and Python's headers, then install Tenure again."

try:
    import tenure.kernels.cpu._native as native

    PROBLEM = ""
except ImportError as error:
    native, PROBLEM = None, f"The native kernels were not built ({error})."  # type: ignore[assignment]

IS_BUILT = not PROBLEM
