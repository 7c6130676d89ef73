"""Error bars, the evidence for a signal, and the Cramér–Rao bound."""
