# frozen_string_literal: true

ENV["RAILS_ENV"] = "test"
ENV["WEBHOOK_SECRET"] = "whsec_#{['a secret that only the tests use'].pack('m0')}"

require_relative "../config/environment"
require "rails/test_help"
require "denoised/testing"

ENV["VERBOSE"] = "false"
ActiveRecord::Tasks::DatabaseTasks.migrate

class PicturesTest < ActionDispatch::IntegrationTest
  include ActionCable::TestHelper
  include ActiveJob::TestHelper

  setup { Denoised::Testing.fake! }

  def order(**params)
    post pictures_path, params: { prompt: "a red circle on blue", **params }
    Picture.last
  end

  test "a prompt becomes an attached image, with progress on the way" do
    picture = perform_enqueued_jobs { order(steps: "8", premium: "1") }

    assert_equal "image/png", picture.image.content_type
    assert_equal [8, "premium"], Denoised.jobs.first.spec.to_h.values_at(:steps, :priority)
    assert_includes broadcasts(PictureChannel.broadcasting_for(picture)).map { JSON.parse(_1)["percent"] }, 50
  end

  test "an attached image can be the start of another" do
    picture = perform_enqueued_jobs { order }
    assert_predicate Denoised.generate(init_image: picture.image, mask_image: picture.image.blob), :succeeded?
    assert_raises(Denoised::InvalidRequest) { Denoised.generate(init_image: Picture.new.image) }
  end

  test "a failed job shows its cause" do
    Denoised::Testing.fail_next(message: "out of memory")
    assert_equal "out of memory", perform_enqueued_jobs { order }.error
  end

  test "a full queue keeps the prompt and saves nothing" do
    Denoised::Testing.refuse_next(Denoised::QueueFull.new(retry_after: 7))

    assert_nil order(prompt: "a white square on black")
    assert_select "[role=alert]", /in 7 s/
    assert_select "input[value=?]", "a white square on black"
  end

  test "an expired job ends its picture" do
    picture = order
    Denoised.delete_job(picture.job_id)
    perform_enqueued_jobs
    assert_equal "failed", picture.reload.state
  end

  test "the webhook alone attaches the image, once, and only if it is signed" do
    picture = order
    body, headers = Denoised::Testing.webhook(picture.job_id, ENV.fetch("WEBHOOK_SECRET"))

    post "/webhooks/denoised", params: body, headers: headers.except("webhook-signature")
    assert_response :unauthorized

    2.times { post("/webhooks/denoised", params: body, headers:) }
    assert_predicate picture.reload.image, :attached?
    assert_equal 1, ActiveStorage::Blob.count
  end

  test "a visitor sees only their own pictures" do
    order
    reset!
    get root_path
    assert_select "article", 0
  end
end
