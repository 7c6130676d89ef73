"""Class averages of rotated images, by the same likelihood as for shifted rows."""
