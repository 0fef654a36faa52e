"""What tools/results.sh runs."""
