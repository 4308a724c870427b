# A patch adds /etc/capve/settings.
