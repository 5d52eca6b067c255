"""Where files lie: disks, URLs and buckets, and the lease that gives a folder one writer."""
