"""What reads or rewrites a traced program."""
