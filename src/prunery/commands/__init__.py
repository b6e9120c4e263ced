"""What each command does, from the command line and from Python alike."""
