"""Fleet files, the private server, and the processes of replicas."""
