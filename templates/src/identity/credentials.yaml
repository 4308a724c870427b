# There is no Secret: the identity has the credentials.
