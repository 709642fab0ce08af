"""The classes that rules and wrappers are written on."""
