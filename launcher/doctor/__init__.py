"""`launcher doctor`: the settings, proved on this hardware with a tiny model of our own."""
