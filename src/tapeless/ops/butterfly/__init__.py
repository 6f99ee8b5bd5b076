"""The butterfly multiply: O(n log n) work, and no level stored for backward."""
