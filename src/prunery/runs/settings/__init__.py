"""One definition of each setting, for flags, YAML and keywords. Imports no torch."""
