"""The registry of heads, the transducer and the attention decoder."""
