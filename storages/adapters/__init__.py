"""relive inside other libraries. Each module needs its library, and the core imports none."""
