"""Each structure's status, and the checks that are independent of the anatomy."""
