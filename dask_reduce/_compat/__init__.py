"""Every use of another library's private parts, each with a fallback."""
