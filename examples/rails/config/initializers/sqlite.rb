# frozen_string_literal: true

# Lets threads share SQLite, as Rails 8 does by itself: a transaction takes its lock at the start,
# and waits for it in a way that lets the holder run.
module SharedSqlite
  private

  def configure_connection
    super
    database = @raw_connection || @connection
    database.busy_handler { |tries| tries < 3000 && sleep(0.01) }
    database.define_singleton_method(:transaction) { |*, &block| super(:immediate, &block) }
  end
end

ActiveSupport.on_load(:active_record_sqlite3adapter) { prepend SharedSqlite } if Rails::VERSION::MAJOR < 8
