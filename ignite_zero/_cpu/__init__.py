"""What only CPU ranks use: transfers through shared memory and sockets, mapped weights, and care of the heap."""
