"""Getting observations from files, memory and other processes to the device that computes."""
