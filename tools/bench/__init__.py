"""`make bench`: tierfs beside its peers, in one run. `tierctl bench` and fio make the load."""
