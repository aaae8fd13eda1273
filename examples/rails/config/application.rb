# frozen_string_literal: true

require_relative "boot"

require "logger"
require "rails"
require "active_job/railtie"
require "active_record/railtie"
require "active_storage/engine"
require "action_controller/railtie"
require "action_view/railtie"
require "action_cable/engine"
require "rails/test_unit/railtie"

Bundler.require

module Pictures
  class Application < Rails::Application
    config.load_defaults Rails::VERSION::STRING.to_f
    config.cache_classes = true
    config.eager_load = true
    config.cache_store = :memory_store
    config.log_level = :info
    config.active_record.dump_schema_after_migration = false

    config.active_storage.service = :disk
    config.active_storage.analyzers = []
    config.active_job.log_arguments = false
    # A FollowPictureJob holds a thread for as long as its picture takes.
    config.active_job.queue_adapter = ActiveJob::QueueAdapters::AsyncAdapter.new(max_threads: 32)

    # Action Cable's script, straight from its gem, since this app has no asset pipeline.
    config.middleware.insert_after ActionDispatch::Static, ActionDispatch::Static,
                                   ActionCable::Engine.root.join("app/assets/javascripts").to_s
  end
end
