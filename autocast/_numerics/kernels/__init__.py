"""What calls the C extension, and its reference implementations. All take plain arrays."""
