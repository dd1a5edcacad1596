"""From a call to its loops: by reading its function, or on the caller's word."""
