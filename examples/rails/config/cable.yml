development:
  adapter: async

test:
  adapter: test
