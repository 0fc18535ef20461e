"""Which ids are drawn. Nothing here sees the payload."""
