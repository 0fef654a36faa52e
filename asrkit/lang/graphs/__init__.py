"""Every graph builder: H, L, G and P, decoding graphs, and the graphs of transcripts and of users' grammars."""
