# clusterctl would read 01024 as octal. The lines between the default and the value
# come out as comments, unless the number has a leading zero: then they tag it as text.
memory: # ${@1:=4096}
  # ${@1/#0/
  !!str #}
  # ${@1/+0/
  !!str #}
  # ${@1/ 0/
  !!str #}
  ${@1:=4096}
