"""What everything uses: checks, array types, mapped axes and compilation."""
