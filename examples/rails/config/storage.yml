disk:
  service: Disk
  root: <%= Rails.root.join("storage", Rails.env) %>
