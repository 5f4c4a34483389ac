"""Every use of another library's private or undocumented parts.

Each module is named for the library that it wraps. Each use has a fallback for when that library
changes. A fallback may be slower, but never drops a safety check. The tests in `tests/compat`
notice such a change, and exercise the fallbacks.
"""
