"""Starting ranks, and finding out about ranks that another launcher has started."""
