"""The main job: every reduction, fitted together."""
