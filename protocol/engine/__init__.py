"""The TokenSpeed engine wire, whose layout is upstream's, and our extensions to it."""
