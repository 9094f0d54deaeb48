"""The `dense` matcher: steerable descriptors and pose voting, for cues at any heading."""
