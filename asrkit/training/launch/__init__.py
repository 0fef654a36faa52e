"""Starting the ranks, and what happens when one fails."""
