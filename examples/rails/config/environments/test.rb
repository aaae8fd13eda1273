# frozen_string_literal: true

Rails.application.configure do
  config.active_job.queue_adapter = :test
  config.active_record.maintain_test_schema = false
  config.action_controller.allow_forgery_protection = false
end
