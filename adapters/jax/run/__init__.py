"""What happens at each launch: its gates are set, its outputs checked, and its readings stored."""
