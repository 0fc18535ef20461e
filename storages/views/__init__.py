"""What is read around each id. Nothing here knows how the ids were drawn."""
