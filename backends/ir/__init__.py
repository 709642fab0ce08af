"""The tracer, and the programs that it records for the emitters."""
