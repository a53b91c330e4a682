"""The compile cache on disk: plans by their graph, and programs by their plan and sizes."""
