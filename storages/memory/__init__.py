"""Where bytes live and how they are copied. Nothing here knows about replay."""
