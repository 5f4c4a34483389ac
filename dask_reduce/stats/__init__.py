"""Descriptive statistics, as graph builders."""
