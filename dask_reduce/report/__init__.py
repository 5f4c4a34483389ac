"""The main job as one HTML page."""
