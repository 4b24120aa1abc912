"""Say what a checkpoint holds: from its headers (`summarize`), and from its values too (`inspect`)."""
