development:
  adapter: sqlite3
  database: storage/development.sqlite3
  pool: 50
  timeout: 5000

test:
  adapter: sqlite3
  database: ":memory:"
