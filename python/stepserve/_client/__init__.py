"""The NumPy client. Free of torch."""
